from playwright.sync_api import sync_playwright

from tests.support import needs
from tests.support.projects import Project, document, rows, write_jsonl
from tunelathe.store.store import open_store

HOSTILE = "<script>window.ran=1</script><img src=x onerror='window.ran=1'>"


def test_the_report_opens_alone_and_users_text_stays_text(tmp_path, tiny_model, local_runner):
    chromium = needs.program("chromium")
    needs.program("llama-server")
    settings = {"gate": {"margin": 0.3}, "engines": [{"backend": "gguf"}], "benchmark": {"concurrency": 1}}
    project = Project(tmp_path / "project", tiny_model, **settings)
    wrong = [row | {"response": "<b>"} for row in rows(range(10, 26))]
    write_jsonl(project.folder / "<i>wrong.jsonl", [*wrong, {"prompt": "Empty", "response": ""}])
    write_jsonl(project.folder / "eval.jsonl", [*rows([31, 42]), {"prompt": HOSTILE, "response": "<b>"}])
    project.run()
    result = project.run({"data.train": "<i>wrong.jsonl", "train.eval_steps": 20})
    stored = open_store().storage.read(f"reports/{result['run']}.html")

    path = document("report", result["run"], "--output", tmp_path / "report.html")["path"]

    assert (tmp_path / "report.html").read_bytes() == stored
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page, requests = browser.new_page(bypass_csp=True), []  # so that escaping alone is tested
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{path}")
        assert requests == [f"file://{path}"]
        assert (page.evaluate("window.ran"), page.locator("script, img, i, td b").count()) == (None, 0)
        assert page.locator("h1").inner_text().startswith("Refused")
        tops = [page.locator(part).bounding_box()["y"] for part in ("#verdict", "#speed-1", "#data", "#changes")]
        assert tops == sorted(tops)
        assert page.locator("#speed-1 .name").all_text_contents() == ["tuned", "gguf-q8_0"]
        assert len(page.locator("#loss polyline").get_attribute("points").split()) == 80
        assert page.locator("#loss .held-out").count() >= 4
        assert "<i>wrong.jsonl, line 81" in page.locator("#data").inner_text()
        assert page.locator("#changes h3").all_inner_texts() == ["10 got worse", "1 got better"]
        assert HOSTILE in page.locator("#changes").inner_text()
        assert "eval.jsonl, line 11" in page.locator("#changes .where").all_inner_texts()
        assert page.locator("#wrong .where").first.inner_text() == "eval.jsonl, line 1"
        explanation = page.locator("#explanation").text_content()
        assert "0 added, 0 removed, 80 relabelled" in explanation and "<i>wrong.jsonl, line 1" in explanation
        assert page.locator("#relabellings td").all_text_contents() == ["fruit", "<b>", "48", "animal", "<b>", "32"]
        lost = page.locator(".shifts tr", has_text="beyond chance").locator("td")
        assert lost.all_inner_texts() == ["fruit", "100.0%", "0.0%", "-100.0", "6", "beyond chance"]
        assert page.locator("#history td").all_inner_texts()[:2] == ["1", "gguf-q8_0"]
        assert page.locator("#confusions .miss").all_inner_texts() == ["4", "6"]
        assert page.locator("#wrong tbody tr:visible").count() == 10
        page.get_by_label("animal").check()
        assert page.locator("#wrong tbody tr:visible").count() == 4
