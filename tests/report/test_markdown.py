import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tunelathe.report.markdown import escape, table

PIECES = [*"\\`*_[]()<>|~#!&;-+=.:@ 1a", "amp", "__", "\n", "```", "1. ", "http://"]


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
@example("<script>x</script> ![i](http://a/b) **b** `c` a|b &amp; \\ # _e_\n\n- item")
def test_users_text_stays_text(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    for page in (escape(text), f"# {escape(text)}", table([["h"], [text]])):
        *_, last = (token.children for token in parser.parse(page) if token.type == "inline")
        assert [(part.type, part.content) for part in last] == [("text", " ".join(text.split()))]


@pytest.mark.parametrize("text", ["28.3%", "onnx-int8", "exact_match", "kinds@production", "a.jsonl (sha256:0)"])
def test_ordinary_text_is_left_readable(text):
    assert escape(text) == text


def test_an_address_does_not_become_a_link():
    assert escape("http://a.b www.a.b me@a.b") == r"http\://a.b www\.a.b me\@a.b"
