from markdown_it import MarkdownIt

from tunelathe.pipeline.markdown import escape


def test_users_text_stays_text():
    text = "<script>x</script> ![i](http://a/b) **b** `c` a|b &amp; \\ # _e_"
    page = MarkdownIt().enable("table").parse(f"| h |\n| - |\n| {escape(text + chr(10) * 2 + '- item')} |")
    (cell,) = [token.children for token in page if token.type == "inline"][1:]
    assert [(part.type, part.content) for part in cell] == [("text", f"{text} - item")]
