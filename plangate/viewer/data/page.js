// All HTML here comes from the templates, which escape the run's text.
const { run, root } = document.body.dataset;
const [main, aside, problem] = ["main", "aside", "#problem"].map((name) => document.querySelector(name));
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
let version = document.body.dataset.version; // empty in an exported file
let wanted, chosen, zoom = 0, latest = 0;

async function part(name) {
  if (!version) return document.getElementById(`part-${name}`).innerHTML;
  const response = await fetch(`${name}?run=${encodeURIComponent(run)}`);
  if (!response.ok) throw new Error(await response.text());
  return response.text();
}

function fill(details) {
  return (details.filled ??= part(details.id).then((html) => (details.lastElementChild.innerHTML = html)));
}

// The new pane is made off the page, with what was open still open, so that a live run doesn't flicker.
async function choose(name, call) {
  const ticket = ++latest, same = name === chosen, pane = document.createElement("div");
  pane.innerHTML = await part((wanted = name));
  for (const each of same ? all(".part", pane) : []) each.open = document.getElementById(each.id)?.open ?? each.open;
  const holder = call && all("[data-last]", pane).find((each) => +each.dataset.last >= +call);
  if (holder) holder.open = true;
  await Promise.all(all("[data-part][open]", pane).map(fill));
  if (ticket !== latest) return;
  for (const each of same ? all(".part", pane) : []) {
    const old = document.getElementById(each.id)?.querySelectorAll("details") ?? [];
    all("details", each).forEach((inner, place) => (inner.open = old[place]?.open));
  }
  const top = same ? aside.scrollTop : 0;
  aside.replaceChildren(pane);
  aside.scrollTop = top;
  chosen = name;
  history.replaceState(null, "", `#${name}`);
  for (const each of all(".chosen")) each.classList.remove("chosen");
  for (const each of all(`[data-node="${name}"], #call-${call}`)) each.classList.add("chosen");
  document.getElementById(`call-${call}`)?.scrollIntoView({ block: "center" });
}

function fit() {
  const graph = main.querySelector(".graph"), box = graph.firstElementChild;
  box.style.zoom = Math.max(0.6, Math.min(1, (graph.clientWidth - 8) / parseFloat(box.style.width)));
  main.querySelector("#zoom").value = zoom;
  main.querySelector(".timeline").style.setProperty("--zoom", 2 ** zoom);
}

async function follow() {
  try {
    const now = await part("version");
    if (now !== version && !main.querySelector("select:focus, input:active")) {
      const html = await part("overview");
      const places = all(".scrolls", main).map((each) => [each.scrollLeft, each.scrollTop]);
      main.innerHTML = html;
      fit();
      all(".scrolls", main).forEach((each, place) => each.scrollTo(...places[place]));
      await choose(wanted);
      version = now;
    }
    problem.hidden = true;
  } catch (error) {
    problem.textContent = `Not up to date: ${error instanceof TypeError ? "the viewer has stopped." : error.message}`;
    problem.hidden = false;
  }
  setTimeout(follow, 1000);
}

addEventListener("click", ({ target }) => {
  const node = target.closest("[data-node]");
  if (node) choose(node.dataset.node, target.dataset.call);
});
addEventListener("toggle", ({ target }) => target.matches("[data-part][open]") && fill(target), true);
addEventListener("input", ({ target }) => {
  if (target.id === "zoom") zoom = target.value, fit();
  else location = `?run=${encodeURIComponent(target.value)}`;
});
addEventListener("resize", fit);
fit();
await choose(location.hash.slice(1) || root).catch(() => choose(root));
if (version) follow();
