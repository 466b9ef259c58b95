"""Both reports in headless Chromium, made by the commands that a user runs."""

import csv
import dataclasses
import os
import shutil
from pathlib import Path

import pytest
from commands import shardcheck
from playwright.sync_api import sync_playwright

from shardcheck.reports import write_report
from shardcheck.schema.results import read_records

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def visit():
    """Opens a page. In the end, none may have logged an error or asked for anything but itself."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or name it in CHROMIUM"
    troubles = []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("console", lambda entry: troubles.append(entry.text))
        page.on("pageerror", troubles.append)
        page.on(
            "request", lambda asked: asked.url.endswith("report.html") or troubles.append(asked)
        )

        def visit(path):
            page.goto(Path(path).absolute().as_uri())
            return page

        yield visit
    assert troubles == []


def drawn_charts(page):
    sizes = page.locator("img:visible").evaluate_all("all => all.map(one => one.naturalWidth)")
    assert all(sizes)
    return len(sizes)


def column(page, number):
    return page.locator(f".points tbody td:nth-child({number})").all_inner_texts()


def exported(page):
    with page.expect_download() as download:
        page.locator("#benchmarks button").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_the_correctness_report(visit):
    flags = ["--world", "sim", "--device", "host", "--examples", 30]
    shardcheck("run", "all_reduce", "--subject", "planted:deadlocks", *flags, "--out", "a")
    shardcheck("run", "scan", "broadcast", *flags, "--out", "b")
    assert shardcheck("report", "a", "b").returncode == 1
    page = visit("out/report.html")
    rows = page.locator("#matrix tbody tr")
    assert (drawn_charts(page), page.locator(".timeline .waiting:visible").count()) == (4, 3)
    for words, findings in (("SCAN", 0), ("all_reduce hang", 1)):
        page.fill("#filter", words)
        assert (rows.count(), page.locator("article:visible").count()) == (1, findings)
    page.fill("#filter", "")
    page.locator("#matrix thead th").first.click()
    assert rows.locator("th").all_inner_texts() == ["all_reduce", "broadcast", "scan"]


def test_the_performance_report(visit):
    flags = ["--ranks", "1,2", "--sizes", "2K,16K,1M", "--time", 0.001, "--device", "host"]
    subjects = ["--subject", "builtin", "--subject", "mpi4py"]
    assert shardcheck("bench", "all_reduce", "scan", *subjects, *flags).returncode == 0
    page = visit("out/report.html")
    assert (drawn_charts(page), len(column(page, 1))) == (10, 24)
    page.fill("#filter", "scan")
    assert (drawn_charts(page), column(page, 1)) == (5, ["scan"] * 12)
    for sizes in ([2048, 16384, 2**20], [2**20, 16384, 2048]):
        page.locator("th", has_text="bytes").click()
        assert list(map(int, column(page, 6)[::4])) == sizes

    point = read_records(Path("out"), print)[0]
    names = ['=HYPERLINK("x")', "1E5", "-3", "a,b", "é"]
    many = [dataclasses.replace(point, workload=name) for name in names * 300]
    page = visit(write_report([(Path("many"), many)], Path("many")))
    head, *rows = exported(page)
    assert (len(column(page, 1)), len(rows), rows[0][head.index("bytes")]) == (1000, 1500, 2048)
    assert [row[1] for row in rows[:5]] == ['\'=HYPERLINK("x")', "'1E5", "'-3", "a,b", "é"]
