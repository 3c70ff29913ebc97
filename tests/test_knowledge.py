"""Indexing and searching a folder, and a retriever in its place."""

import asyncio
import os
import random
import sqlite3
import subprocess
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.retrievers import BaseRetriever
from langchain_core.vectorstores import InMemoryVectorStore
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from plangate.knowledge import Embedder, Passage, local_embedder, open_knowledge
from plangate.spec.errors import InputError, ProviderError, StorageError

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def opened(folder, embedder=None):
    return open_knowledge(folder, folder.parent / "home", embedder)


async def indexed(folder, files, embedder=None):
    save(folder, files)
    knowledge = opened(folder, embedder)
    assert await knowledge.refresh() == []
    return knowledge


async def sources(knowledge, query, limit=100):
    return [passage.source for passage in await knowledge.search(query, limit)]


def pdf(path, pages, password=None):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(600, 800), ContentStream(None, None)
        content.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
        page[NameObject("/Resources")] = names(Font=names(F=font))
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(path)


def word(path, paragraphs):
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'
        for style, text in paragraphs
    )
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("word/document.xml", f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')


class Topics:
    """A scripted embedder that knows a few synonyms, and keeps what it was asked."""

    def __init__(self):
        self.asked = []

    async def __call__(self, texts):
        self.asked += texts
        topics = [("refund", "money"), ("parcel", "shipping"), ("leave", "holiday")]
        return [[0.01, *(sum(map(text.lower().count, words)) for words in topics)] for text in texts]


GIFTS = "Vouchers never expire."
WRITTEN = {
    "a.md": (
        f"---\ntitle: x\n---\n# Shop\n\n```\n# code\n```\n\n## Hours\nNine.\n\nGifts\n---\n{GIFTS}\n",
        "Shop > Gifts",
    ),
    "a.rst": (f"====\nShop\n====\n\nHours\n=====\n\nNine.\n\n:mod:`Gifts`\n============\n\n{GIFTS}\n", "Shop > Gifts"),
    "a.txt": (f"\n{GIFTS}\n", ""),
    "a.html": (
        f"<nav>Vouchers</nav><h1>Shop</h1>\n<script>vouchers()</script><h2>Gifts</h2>\n<p><a href=x>{GIFTS}</a></p>",
        "Shop > Gifts",
    ),
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize(("bom", "newline", "case"), [("", "\n", str.lower), ("\ufeff", "\r\n", str.upper)])
async def test_text_formats_keep_their_headings_however_they_were_saved(folder, name, bom, newline, case):
    text, heading = WRITTEN[name]
    knowledge = await indexed(folder, {f"sub/{case(name)}": bom + text.replace("\n", newline)})
    assert await knowledge.search("voucher") == [Passage(f"sub/{case(name)}", heading, None, GIFTS)]


async def test_a_pdf_keeps_its_pages_and_a_word_file_its_headings(folder):
    pdf(folder / "a.pdf", ["Open at nine.", "", GIFTS], password="")  # locked against editing, as many are
    word(folder / "b.docx", [("Heading1", "Shop"), ("Heading2", "Gifts"), ("Normal", GIFTS)])
    found = await (await indexed(folder, {})).search("vouchers")
    assert set(found) == {Passage("a.pdf", "", 3, GIFTS), Passage("b.docx", "Shop > Gifts", None, GIFTS)}


@pytest.mark.parametrize(
    "table",
    [
        'item,price\nbolt,1\n"nut, hex",2\n',
        "\ufeffitem;price\r\nbolt;1\r\n;\r\n\r\nnut, hex;2\r\n",
        "item\tprice\nbolt\t1\nnut, hex\t2",
        'Price list,\n,\nitem,price\n bolt , 1 \n"nut, hex",2\n',
    ],
)
async def test_each_value_of_a_table_has_its_columns_name(folder, table):
    [found] = await (await indexed(folder, {"prices.csv": table})).search("bolt")
    assert found.text.endswith("item, price\nitem: bolt; price: 1\nitem: nut, hex; price: 2")


@pytest.mark.parametrize(
    ("table", "row"),
    [
        ("item;note\n" + "bolt;long, thin, grey\n" * 3, "item: bolt; note: long, thin, grey"),
        (",item,price\n0,bolt,1\n1,nut,2\n", "1; item: nut; price: 2"),
        ("item,price\nbolt,1,check this\nnut,2\n", "item: nut; price: 2"),
        ("item,price,note\nbolt,1,\nnut,2,\n", "item: nut; price: 2"),
        ("sep=;\n\nitem;price\nbolt;1,5\n", "item: bolt; price: 1,5"),
    ],
)
async def test_an_uneven_table_keeps_its_delimiter_and_header(folder, table, row):
    assert (await (await indexed(folder, {"a.csv": table})).text("a.csv")).split("\n")[-1] == row


@seeded
@given(st.lists(st.tuples(st.sampled_from(["word ", "End. ", "x", "\n", "\n\n", "字", "。"]), st.integers(1, 700))))
async def test_cutting_into_passages_loses_nothing(runs):
    text = "".join(piece * count for piece, count in runs)
    with tempfile.TemporaryDirectory() as top:
        knowledge = await indexed(Path(top, "docs"), {"a.txt": text})
        assert "".join((await knowledge.text("a.txt")).split()) == "".join(text.split())
        assert all(len(passage.text) <= 1200 for passage in await knowledge.search("word end x 字", 1000))


async def test_each_file_that_cannot_be_read_is_named_and_the_rest_are_indexed(folder):
    save(folder, {"good.md": GIFTS, "empty.md": "", "empty.csv": "", "photo.png": b"\x89PNG", "sheet.xlsx": "x"})
    save(folder, {"cut.pdf": "%PDF-1.7\n", "cut.docx": "PK", "old.txt": b"caf\xe9", os.fsdecode(b"\xe9.md"): "x"})
    pdf(folder / "scan.pdf", [""])
    pdf(folder / "locked.pdf", [GIFTS], password="secret")
    word(folder / "bomb.docx", [("Normal", "x" * 21_000_000)])
    with (folder / "huge.txt").open("w") as file:
        file.truncate(10**10)
    os.mkfifo(folder / "pipe.md")
    expected = {"sheet.xlsx": "save it as", "old.txt": "UTF-8", "scan.pdf": "OCR", "locked.pdf": "password"}
    expected |= {"bomb.docx": "20 MB", "huge.txt": "20 MB", "cut.pdf": "", "cut.docx": "zip", r"'\udce9.md'": "rename"}
    knowledge = opened(folder)
    for _ in range(2):
        problems = dict(line.split(": ", 1) for line in await knowledge.refresh())
        assert problems.keys() == expected.keys()
        assert [name for name, words in expected.items() if words not in problems[name]] == []
    assert await sources(knowledge, "vouchers") == ["good.md"]
    save(folder, {"old.txt": "café"})
    assert len(await knowledge.refresh()) == len(expected) - 1
    assert await sources(knowledge, "cafe") == ["old.txt"]


async def test_only_what_changed_is_read_and_embedded_again(folder):
    topics, steps = Topics(), []
    files = {"a.md": "# One\nrefund\n# Two\nparcel", "b.md": "holiday", "c.md": "obsolete"}
    await indexed(folder, files, Embedder("topics", topics))
    knowledge = opened(folder, Embedder("topics", topics))
    topics.asked.clear()
    await knowledge.refresh(lambda *step: steps.append(step))
    assert (steps, topics.asked) == ([], [])

    before = (folder / "a.md").stat()
    await asyncio.sleep(0.02)
    save(folder, {"a.md": "# One\nrefund\n# Two\npallet"})
    os.utime(folder / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date, as `cp -p` leaves
    (folder / "b.md").rename(folder / "z.md")
    (folder / "c.md").unlink()
    await knowledge.refresh(lambda *step: steps.append(step))
    assert (steps[0], steps[-1], topics.asked) == ((0, 4), (5, 5), ["Two\npallet"])
    words = opened(folder)
    assert [await sources(words, each) for each in ("pallet", "holiday", "parcel obsolete")] == [["a.md"], ["z.md"], []]
    assert sorted(await sources(knowledge, "anything")) == ["a.md", "a.md", "z.md"]
    assert await knowledge.text("c.md") is None


async def test_a_moved_file_is_not_embedded_again_when_the_work_takes_many_batches(folder, monkeypatch):
    topics = Topics()
    knowledge = await indexed(folder, {"a.md": "refund"}, Embedder("topics", topics))
    (folder / "a.md").rename(folder / "z.md")
    monkeypatch.setattr("plangate.knowledge.folder.BATCH_SECONDS", 0)
    await knowledge.refresh()
    assert topics.asked == ["refund"]


async def test_hidden_ignored_and_linked_files_are_never_indexed(folder, tmp_path):
    (tmp_path / ".git").mkdir()
    save(tmp_path, {".gitignore": "*.private.md\n/docs/drafts/\n", "outside/x.md": "word"})
    closed = [".notes.md", ".hidden/a.md", "~$a.docx", "a.private.md", "drafts/a.md", "build/a.md", "sub/b.txt"]
    save(folder, {".gitignore": "\ufeffbuild/\r\n[\r\n", "sub/.gitignore": "*.txt\n!keep.txt"})
    (folder / "link.md").symlink_to(tmp_path / "outside/x.md")
    (folder / "linked").symlink_to(tmp_path / "outside")
    knowledge = await indexed(folder, dict.fromkeys([*closed, "a.txt", "sub/keep.txt"], "word"))
    assert sorted(await sources(knowledge, "word")) == ["a.txt", "sub/keep.txt"]
    save(folder, {".gitignore": "build/\na.txt"})
    await knowledge.refresh()
    assert await sources(knowledge, "word") == ["sub/keep.txt"]


PATTERNS = ["*", "*.md", "a", "a/", "/a", "b/", "a/*", "a/**", "**/b", "a/b", "x.md", "/x.md", "a/x.md", "*/", "**/"]
PATTERNS += ["**", "/*", "a/**/", "a/*/", "a/**/x.md"]
RULES = st.lists(st.tuples(st.sampled_from(["", "!"]), st.sampled_from(PATTERNS)).map("".join), max_size=4)


@settings(seeded, max_examples=60)
@given(RULES, RULES)
@example(["a/**"], ["!*"])
@example(["a", "!*/"], [])
async def test_what_is_ignored_is_what_git_ignores(outer, inner):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top, "docs")
        save(folder, {".gitignore": "\n".join(outer), "a/.gitignore": "\n".join(inner)})
        names = [f"{place}{name}" for place in ("", "a/", "b/", "a/a/", "a/b/", "b/a/") for name in ("x.md", "y.txt")]
        knowledge = await indexed(folder, dict.fromkeys(names, "word"))
        command = "git init -q --template= && git ls-files -o --exclude-per-directory=.gitignore"
        listed = subprocess.check_output(command, shell=True, cwd=folder, text=True, env={"PATH": os.environ["PATH"]})
        assert set(await sources(knowledge, "word")) == set(listed.split()) & set(names)


LANGUAGES = {
    "zh.md": ("退款将在收到商品后三十天内处理。", "退款需要多久？"),
    "zh2.md": ("包裹每个工作日中午从仓库发出。", "仓库什么时候发包裹"),
    "ja.md": ("有給休暇は年間二十日です。パスワードは毎年変更します。", "ﾊﾟｽﾜｰﾄﾞの変更"),
    "ko.md": ("환불은 삼십일 이내에 처리됩니다.", "환불이 언제"),
    "th.md": ("การคืนเงินใช้เวลาสามสิบวัน", "คืนเงินกี่วัน"),
    "hi.md": ("धनवापसी तीस दिनों में होती है।", "धनवापसी कब"),
    "de.md": ("Die Straße zum Café ist gesperrt.", "STRASSE cafe"),
    "en.md": ("Parcels are shipped daily.", "What about shipping a parcel?"),
}


async def test_keyword_search_in_many_languages(folder):
    knowledge = await indexed(folder, {name: text for name, (text, _) in LANGUAGES.items()})
    assert [(await sources(knowledge, query))[0] for _, query in LANGUAGES.values()] == list(LANGUAGES)


@seeded
@given(
    st.text(st.characters()) | st.lists(st.sampled_from([*"\"'*^:()-+\0\ud800", "NEAR", "OR", "text"])).map(" ".join)
)
async def test_a_query_is_only_ever_text(tmp_path_factory, query):
    knowledge = await indexed(tmp_path_factory.getbasetemp() / "queries/docs", {"a.md": GIFTS})
    assert await sources(knowledge, f"{query} vouchers {query}") == ["a.md"]


async def test_fused_search_finds_both_meaning_and_exact_words(folder):
    files = {
        "refunds.md": "A refund takes a week.",
        "codes.md": "Error E4711 is a jam.",
        "post.md": "One parcel a day.",
    }
    knowledge = await indexed(folder, files, Embedder("topics", Topics()))
    assert await sources(opened(folder), "money back") == []
    assert await sources(knowledge, "money back", 1) == ["refunds.md"]
    assert set(await sources(knowledge, "money E4711", 2)) == {"refunds.md", "codes.md"}


async def test_the_nearest_vector_is_found_among_more_than_the_shortlist(folder):
    async def embed(texts):
        draws = [random.Random(text.split()[-1].lstrip("q")) for text in texts]
        return [[draw.gauss() for _ in range(60)] for draw in draws]

    knowledge = await indexed(folder, {"a.md": "".join(f"# h\n{n}\n" for n in range(3000))}, Embedder("x", embed))
    assert [(await knowledge.search(f"q{n}"))[0].text for n in (0, 1234, 2999)] == ["0", "1234", "2999"]


async def test_another_embedder_embeds_everything_again(folder):
    await indexed(folder, {"a.md": "refund", "b.md": "parcel"}, Embedder("first", Topics()))
    second = Topics()
    knowledge = await indexed(folder, {}, Embedder("second", second))
    assert (sorted(second.asked), await sources(knowledge, "shipping", 1)) == (["parcel", "refund"], ["b.md"])


async def test_a_failed_embedder_loses_no_work(folder):
    topics = Topics()

    async def failing(texts):
        return [] if topics.asked else await topics(texts)

    save(folder, {f"{n}.md": f"refund {n}" for n in range(50)})
    with pytest.raises(ProviderError, match="did not return 18 vectors"):
        await opened(folder, Embedder("topics", failing)).refresh()
    await indexed(folder, {}, Embedder("topics", topics))
    assert len(topics.asked) == 50


async def test_refreshes_at_once_do_the_work_once(folder):
    topics = Topics()
    save(folder, {f"{n}.md": f"refund {n}" for n in range(50)})
    await asyncio.gather(*(opened(folder, Embedder("topics", topics)).refresh() for _ in range(5)))
    assert len(topics.asked) == len(await sources(opened(folder), "refund")) == 50


async def test_folders_that_share_a_home_stay_apart(tmp_path):
    ours, theirs = [await indexed(tmp_path / name, {"a.md": f"word {name}"}) for name in ("ours", "theirs")]
    assert [passage.text for passage in await ours.search("word theirs")] == ["word ours"]
    assert (await ours.text("../theirs/a.md"), await theirs.text("A.MD")) == (None, "word theirs")


async def test_a_wrong_folder_or_a_bad_index_gets_a_clear_error(folder):
    knowledge = await indexed(folder, {"a.md": GIFTS})
    for path, message in [(folder / "none", "does not exist"), (folder / "a.md", "is a file")]:
        with pytest.raises(InputError, match=message):
            await opened(path).refresh()
    [index] = (folder.parent / "home/indexes").glob("*.sqlite")
    with closing(sqlite3.connect(index)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="newer"):
        await knowledge.refresh()
    index.write_text("damaged" * 1000)
    with pytest.raises(StorageError, match="delete it"):
        await knowledge.search("vouchers")
    index.unlink()
    assert (await knowledge.refresh(), await sources(knowledge, "vouchers")) == ([], ["a.md"])


async def test_a_vector_store_takes_the_folders_place(tmp_path):
    store = InMemoryVectorStore(DeterministicFakeEmbedding(size=16))
    store.add_documents([Document(GIFTS, metadata={"source": "shop/a.pdf", "page": 0, "title": "Shop"}), Document("x")])
    knowledge = open_knowledge(store.as_retriever(), tmp_path)
    assert (await knowledge.refresh(), await knowledge.search(GIFTS, 1)) == (
        [],
        [Passage("shop/a.pdf", "Shop", 1, GIFTS)],
    )
    assert (await knowledge.text("a.pdf"), await knowledge.text("b.pdf")) == (f"Shop\n{GIFTS}", None)
    assert list(tmp_path.iterdir()) == []


async def test_a_retriever_needs_no_async_method_and_no_metadata(tmp_path):
    class Echo(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document(query)]

    assert await open_knowledge(Echo(), tmp_path).search("hello") == [Passage("retrieved", "", None, "hello")]


@pytest.mark.heavy
async def test_the_local_model_finds_what_shares_no_word_with_the_query(folder):
    files = {"a.md": "Refunds take thirty days.", "b.md": "Parcels leave at noon.", "c.md": "Staff get paid vacation."}
    knowledge = await indexed(folder, files | {"long.md": "字" * 1200}, local_embedder())
    for query, source in {"money back": "a.md", "package shipping": "b.md", "employee holidays": "c.md"}.items():
        assert (await sources(opened(folder), query), await sources(knowledge, query, 1)) == ([], [source])


@pytest.mark.heavy
async def test_a_local_model_loads_from_a_folder(tmp_path):
    from huggingface_hub import hf_hub_download

    with pytest.raises(InputError, match="can't be loaded"):
        await local_embedder(str(tmp_path)).embed(["x"])
    for file in "tokenizer.json", "onnx/model.onnx":
        (tmp_path / Path(file).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))
    [here], [hub] = await local_embedder(str(tmp_path)).embed([GIFTS]), await local_embedder().embed([GIFTS])
    assert (len(here), here) == (384, pytest.approx(hub))
