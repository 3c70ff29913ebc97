"""Bar charts as one SVG file."""

WIDTH, HEIGHT, LABELS, BARS = 440, 140, 125, 250


def draw(panels: list[tuple[str, dict[str, float]]]) -> str:
    parts = []
    for number, (title, values) in enumerate(panels):
        x, y = 15 + number % 2 * WIDTH, 25 + number // 2 * HEIGHT
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold">{title}</text>')
        for row, (name, value) in enumerate(values.items()):
            top, length = y + 10 + row * 20, BARS * value / max(values.values())
            colour = "#2563eb" if name == "plangate" else "#a8b0bd"
            parts.append(f'<text x="{x}" y="{top + 12}">{name}</text>')
            parts.append(f'<rect x="{x + LABELS}" y="{top}" width="{length:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{x + LABELS + length + 5:.0f}" y="{top + 12}">{value:.1f}</text>')
    size = f'width="{2 * WIDTH}" height="{-(-len(panels) // 2) * HEIGHT + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
