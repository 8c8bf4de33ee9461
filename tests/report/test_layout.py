"""The report in a browser, on a phone and on a desk, with few labels and with many."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support import needs
from tests.support.projects import Project, running_locally, write_jsonl
from tunelathe.pipeline.records import find_run
from tunelathe.runs.driver import store_report
from tunelathe.store.store import open_store

pytestmark = pytest.mark.slow

PHONE = 390
DESK = 1280
ONE_STEP = {"train": {"max_steps": 1}, "benchmark": {"max_new_tokens": 2}}

# The words in tables that start on one line and end on another. Hashes and paths have to.
BROKEN_WORDS = """() => {
    const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        if (!texts.currentNode.parentElement.closest("table:not(#facts)")) continue;
        for (const word of texts.currentNode.data.matchAll(/\\b[a-z]{2,16}(?![a-z0-9])/gi)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""
EMPTY_COLUMNS = """table => [...table.rows[0].cells]
    .filter((_, place) => [...table.rows].slice(1).every(row => !row.cells[place]?.innerText.trim()))
    .map(heading => heading.innerText)"""


def with_labels(project, count):
    labels = [f"balance_not_updated_after_transfer_{number}" for number in range(count)]
    for name, repeats in (("train", range(3)), ("eval", [3])):
        tickets = [
            {"prompt": f"Unfortunately ticket {number} came {repeat} times", "response": label}
            for number, label in enumerate(labels)
            for repeat in repeats
        ]
        write_jsonl(project.folder / f"{name}.jsonl", tickets)


@pytest.fixture(scope="module")
def reports(tmp_path_factory, tiny_model):
    """The file of each report, by what its run is known for."""
    folder = tmp_path_factory.mktemp("layout")
    project = Project(folder / "project", tiny_model, gate={})
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        patch.setenv("TUNELATHE_STORE", str(folder / "store"))
        runs = {"promoted": project.run()["run"]}
        for count in (12, 40, 150):
            with_labels(project, count)
            runs[f"{count} labels"] = project.run(ONE_STEP | {"name": f"labels-{count}"})["run"]
        store = open_store()
    for name, run in runs.items():
        record = find_run(store, run).model_copy(update={"flow_run": "0f3c9a52", "flow_run_name": "brisk-otter"})
        (folder / f"{name}.html").write_bytes(store_report(store, record)[0])
    return {name: folder / f"{name}.html" for name in runs}


@pytest.fixture(scope="module")
def opened(reports):
    def open_report(name, width):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(reports[name].as_uri())
        return page

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=needs.program("chromium"), args=flags).new_page()
        yield open_report


def boxes(page, selector):
    return page.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


def overflow(page, selector):
    return page.locator(selector).evaluate("each => each.scrollWidth - each.clientWidth")


@pytest.mark.parametrize("width", [PHONE, DESK])
@pytest.mark.parametrize("name", ["promoted", "12 labels", "150 labels"])
def test_all_of_it_can_be_read(opened, name, width):
    page = opened(name, width)

    assert overflow(page, "html") == overflow(page, "div:has(> #labels)") == 0
    assert page.evaluate(BROKEN_WORDS) == []
    chart_texts = boxes(page, "svg text")
    assert min(box["height"] for box in chart_texts) >= 12
    assert all(box["left"] >= 0 and box["right"] <= width for box in chart_texts)
    assert min(box["width"] for box in boxes(page, "#labels td:has(.bar)")) >= 64
    targets = page.locator("nav a").evaluate_all("all => all.map(each => each.hash)")
    assert [page.locator(target).count() for target in targets] == [1] * len(targets)


def test_a_phone_reaches_the_filter_from_its_first_screen(opened):
    page = opened("150 labels", PHONE)
    link = page.get_by_role("link", name="Wrong rows")
    assert link.bounding_box()["y"] < 800

    link.click()

    assert 0 < page.locator("#tags").bounding_box()["y"] < 400
    page.get_by_label("transfer_149").check()
    assert page.locator("#wrong tbody tr:visible").count() == 1


def test_twelve_labels_fit_their_matrix_on_a_desk(opened):
    page = opened("12 labels", DESK)
    assert (page.locator("#confusions th").count(), overflow(page, "div:has(> #confusions)")) == (14, 0)


@pytest.mark.parametrize("width", [PHONE, DESK])
def test_a_matrix_that_scrolls_keeps_its_names(opened, width):
    page = opened("40 labels", width)
    frame = page.locator("div:has(> #confusions)")

    frame.evaluate("each => each.scrollTo(1e4, 1e4)")

    (edges,) = boxes(page, "div:has(> #confusions)")
    name = boxes(page, "#confusions td:first-child")[-1]
    heading = boxes(page, "#confusions th")[-1]
    assert frame.evaluate("each => Math.min(each.scrollLeft, each.scrollTop)") > 0
    assert (name["left"], heading["top"]) == pytest.approx((edges["left"], edges["top"]), abs=1)
    assert name["width"] < edges["width"] / 2 and heading["height"] < edges["height"] / 2


@pytest.mark.parametrize("width", [PHONE, DESK])
def test_with_many_labels_the_commonest_mistakes_come_first(opened, width):
    page = opened("40 labels", width)
    assert page.locator("#commonest").bounding_box()["y"] < page.locator("#confusions").bounding_box()["y"]
    assert opened("150 labels", width).locator("#commonest td").count() == 3 * 20


def test_one_step_is_a_point_on_the_chart(opened):
    page = opened("12 labels", DESK)
    (point,) = boxes(page, "#loss circle:not(.held-out)")
    (chart,) = boxes(page, "#loss > svg")
    assert chart["top"] < point["y"] < chart["bottom"] and point["width"] >= 6


def test_it_uses_one_name_for_the_model_and_shows_nothing_empty(opened):
    page = opened("promoted", DESK)
    lengths = [text.split(" to ") for text in page.locator("#data tr:has(.bar) td:first-child").all_inner_texts()]

    assert page.locator("h1").inner_text().startswith("Promoted: the tuned model is version 1")
    assert page.locator("#history td").nth(1).inner_text() == "tuned"
    assert page.locator("#quality").evaluate(EMPTY_COLUMNS) == []
    assert lengths and all(len(set(ends)) == len(ends) for ends in lengths)
    assert "brisk-otter" in page.locator("#facts").inner_text()


def test_it_says_what_the_caller_changed(opened):
    assert 'train={"max_steps": 1}' in opened("12 labels", DESK).locator("#facts").inner_text()
