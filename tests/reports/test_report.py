import base64
import dataclasses
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import planted
import pytest

import shardcheck as sc
from shardcheck.cli import main
from shardcheck.reports import tables, write_report
from shardcheck.schema.record import Evidence, RankEvidence
from shardcheck.schema.results import append_record


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    def charts(self):
        images = [base64.b64decode(source.partition(",")[2]) for source in self.values("src")]
        return [" ".join(ElementTree.fromstring(image).itertext()) for image in images]


def test_the_report_shows_a_run_and_needs_no_network():
    with pytest.raises(sc.Finding) as caught:
        sc.check("all_reduce", planted.wrong_on_rank_5, device="host", mesh="2x3", out="a")
    finding = caught.value.record
    append_record(Path("a"), finding)
    append_record(Path("b"), sc.check("scan", device="host", examples=50))
    assert main(["report", "a", "b"]) == 1
    page = Page(Path("out/report.html"))
    for expected in (
        finding.message,
        finding.replay,
        "No result here comes from a GPU",
        "sub-mesh",
    ):
        assert expected in page.text
    assert len(page.charts()) == 4
    assert "scan" in page.charts()[0]
    cells = [name for name in page.values("class") if re.match(r"rank\b", name)]
    assert ["blamed" in name for name in cells] == [False] * 5 + [True]
    assert all(source.startswith("data:") for source in page.values("src"))
    links = [link for link in page.values("href") if not link.startswith(("#", "data:"))]
    for link, file in zip(links, (finding.trace, finding.case, finding.repro), strict=True):
        assert Path("out", link).samefile(Path("a", file))


def test_text_from_subjects_stays_text(tmp_path):
    text = '"></pre><script>alert(1)</script>$\\frac{$ {{ 7*7 }}\x1b'
    rank = RankEvidence(0, 0, 0, True, text, text, text)
    record = sc.Record(
        *[text] * 4,
        status="error",
        message=text + "\ud800",
        case="javascript:alert(1)",
        replay=text,
        evidence=Evidence((1,), (0,), text, (rank,), (text,)),
        worst_ratio=0.5,
        drawn={group: {text: 1} for group in ("mesh", "dtype", text)},
    )
    about = dict.fromkeys(("workload", "dtype", "algorithm", "hardware", "commit"), text)
    point = dataclasses.replace(record, kind="bench", status="pass", seconds=1, bytes=1, **about)
    records = [record, dataclasses.replace(record, status="unsupported"), point]
    page = Page(write_report([(tmp_path, records)], tmp_path))
    assert [tag for tag, _ in page.tags].count("script") == 1
    assert page.text.count(text) > 10
    assert not any(link.startswith("javascript") for link in page.values("href"))
    assert "$\\frac{$" in page.charts()[0]
    assert "\x1b" not in record.describe()


def test_a_cell_of_the_matrix_shows_its_gravest_record():
    def record(op, world, status):
        return sc.Record(op, "mine", world, "host", status, cases=2)

    rows = [("a", "sim", "pass"), ("a", "sim", "hang"), ("a", "mpi", "pass"), ("b", "sim", "pass")]
    matrix = tables.matrix(tables.record_frame([record(*row) for row in rows]))
    assert [
        (op, [cell and (cell["status"], cell["cases"]) for cell in cells])
        for op, cells in matrix["rows"]
    ] == [("a", [("hang", 4), ("pass", 2)]), ("b", [("pass", 2), None])]


def test_no_records_is_no_pass(tmp_path):
    (tmp_path / "results.jsonl").touch()
    assert main(["report", str(tmp_path)]) == 2
    assert "Nothing was checked" in Page(tmp_path / "report.html").text
