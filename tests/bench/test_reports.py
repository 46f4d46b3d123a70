"""What the reports say, and that no text in them becomes markup."""

import re
from html.parser import HTMLParser

from flagops.bench.reports import html, text
from flagops.bench.results import Report, load
from flagops.bench.timing import Timing

MARKUP = '"><script>x()</script><img src=x> | $\\frac$ [a](b) 模型'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.words = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.words += data


def test_eager_calls_and_graph_replays_are_averaged_apart(report):
    eager, graph = text.headline(report).split("Graph replays: ")
    assert "Eager calls: 2.00x" in eager and "faster on 1, slower on 1" in eager
    assert graph.startswith("12.0x")


def test_the_page_shows_losses_skips_and_missing_peers_and_stands_alone(report):
    source = html.page(report)
    page = Page(source)
    losses = Page(source[source.index("Where flagops is slower") : source.index("<h2>Notes")]).words
    assert "rotary_embedding" in losses and "0.50x" in losses and "swap_blocks" not in losses
    for words in ("too large for memory", "conch did not run", "off by default", "Made-up GPU"):
        assert words in page.words
    assert page.tags.count("svg") == 2 + 2 * 2  # an overview per mode, and two plots per op
    assert page.links and all(link.startswith("#") for link in page.links)


def test_text_never_becomes_markup(report):
    report.machine["device"] = MARKUP
    report.results = report.results[2:]
    for result in report.results:
        result.op = result.label = result.dtype = MARKUP
        result.unavailable = {MARKUP: MARKUP}
    report.results[0].timings[MARKUP] = report.results[0].timings.pop("PyTorch")
    report.results[0].flops = 1
    report.results[1].skipped, report.results[1].wrong = MARKUP, True
    page = Page(html.page(report))
    assert page.tags.count("script") == 1 and "img" not in page.tags and MARKUP in page.words
    markdown = text.markdown(report)
    assert "<" not in markdown and not re.search(r"(?<!\\)\[", markdown)
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {len(text.COLUMNS) + 1}


def test_flops_are_shown_and_stored_only_for_ops_that_count_them(report, tmp_path):
    renderers = (html.page, text.markdown, text.terminal)
    assert not any("FLOP/s" in render(report) for render in renderers)
    for result, flops in zip(report.results, (250_000_000, 3_000_000_000), strict=False):
        result.timings["flagops"], result.flops = Timing(1e-3, 0.0), flops
    (tmp_path / "run.json").write_text(report.to_json())
    for render in renderers:
        words = render(load(tmp_path / "run.json"))
        assert all(part in words for part in ("FLOP/s", "250 G", "3.00 T"))


def test_an_empty_report_renders():
    for render in (html.page, text.markdown, text.terminal):
        words = render(Report({"device": "x"}))
        assert "Nothing was timed" in words and "interrupted" in words


def test_an_op_that_runs_through_the_layers_is_not_called_off(report):
    report.machine["threads"], report.results = "2", report.results[:2]
    for result, name in zip(report.results, ("rms_norm", "an_op_that_is_off"), strict=True):
        result.op, result.default, result.unavailable = name, False, {}
    off, in_layers = text.notes(report)
    assert off.startswith("Off by default") and "an_op_that_is_off" in off and "rms_norm" not in off
    assert "already run" in in_layers and in_layers.endswith(": rms_norm.")
    assert "include" not in off + in_layers  # which would turn all other ops off
    assert "rms_norm on in layers" in Page(html.page(report)).words
