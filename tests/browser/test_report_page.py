"""The HTML report, opened from a file in a real Chromium."""

import os
import re
import shutil
from dataclasses import replace

import pytest
import yaml
from selenium import webdriver
from selenium.webdriver.common.by import By

from snakemake_executor_plugin_oomaware.commands import main
from snakemake_executor_plugin_oomaware.model.attempts import Cause, Identity
from snakemake_executor_plugin_oomaware.store import runs
from snakemake_executor_plugin_oomaware.store.packs import PackRecord, write_pack
from tests.unit.made_up_history import RULES, RUN, attempt, night_of, store

FLAGS = (
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + (("--no-sandbox",) if os.geteuid() == 0 else ()):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def show(records, *options, width=1200):
        store(tmp_path, records)
        page = tmp_path / "report.html"
        assert main(["report", "-d", str(tmp_path), "--html", str(page), *options]) == 0
        browser.set_window_size(width, 900)
        browser.get(page.as_uri())
        assert browser.get_log("browser") == []  # a refused fetch or a bad path would be logged
        return page

    return show


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.text for element in find(browser, selector)]


def five_jobs():
    kill = attempt(outcome=Cause.OOM, input_mb=900, peak_mb=1000, curve=((0, 90), (3600, 990)))
    retry = {"submitted": kill.ended, "ended": kill.ended + 3600}
    return [
        replace(kill, evidence="the kernel counted 1 OOM kill", slurm_id="812"),
        attempt(input_mb=900, attempt=2, mem_mb=2000, peak_mb=1500, **retry),
        attempt(sample="b", input_mb=400, peak_mb=700),
        attempt(sample="c", input_mb=200, peak_mb=420),
        attempt("sort", input_mb=300, peak_mb=210, wall_s=600),
        attempt("sort", "b", Cause.TIMEOUT, runtime=30, wall_s=1800, evidence="state TIMEOUT"),
    ]


def test_five_jobs_get_figures_and_all_four_kinds_of_plot(browser, show):
    show(five_jobs())
    assert texts(browser, ".tile b")[:3] == ["4", "1", "1"]
    assert texts(browser, "#rules tbody th") == ["align", "sort"]
    assert texts(browser, "#setbacks .cause") == ["out of memory", "out of time"]
    for section in ("granted", "input", "timeline", "kills"):
        assert min(find(browser, f"#{section} svg")[0].size.values()) > 100
    assert texts(browser, ".unfinished") == ["1 job did not succeed, of sort. See the causes."]


def test_one_rule_opens_with_the_sizes_that_suggest_gives(browser, show, tmp_path, capsys):
    brief = {"wall_s": 72, "cpu_s": 36, "cpus": 4, "threads": 4}
    store(tmp_path, [attempt(sample="earlier", run_id="2025", peak_mb=400, **brief)])
    show([attempt(peak_mb=100, **brief)])
    assert main(["suggest", "-d", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    profile = yaml.safe_load(said)

    assert texts(browser, "h2")[0] == "What to do"
    assert texts(browser, "#todo dt") == ["mem_mb", "threads"]
    mem_mb, threads = map(int, texts(browser, "#todo dd code"))
    assert mem_mb == profile["set-resources"]["align"]["mem_mb"] > 400
    assert threads == profile["set-threads"]["align"] == 1
    assert texts(browser, ".wasted") == [
        "1.08 GB-min wasted, 90% of its memory",
        "4.2 CPU-min wasted, 88% of its CPUs",
    ]
    find(browser, "summary")[0].click()
    assert texts(browser, "pre")[0] in said


def test_two_hundred_rules_open_with_the_worst_and_can_be_sorted(browser, show):
    show(
        attempt(f"rule_{n}", mem_mb=500 * n, peak_mb=300 * n, queue_s=n if n % 2 else None)
        for n in range(1, 201)
    )
    assert texts(browser, "#todo h3") == [f"rule_{n}" for n in (200, 199, 198, 197, 196)]
    assert find(browser, "#rules")[0].location["y"] < 1200

    def sort(table, title):
        (button,) = (b for b in find(browser, f"#{table} button") if b.text == title)
        button.click()
        names = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return [int(name[5:]) for name in browser.execute_script(names, f"#{table} tbody th")]

    rising = list(range(1, 201))
    assert sort("rules", "size") == rising[::-1]  # "100 GB" before "500 MB"
    assert sort("rules", "size") == sort("time", "rule") == rising  # rule_9 before rule_10
    assert sort("time", "longest wait")[:100] == rising[-2::-2]
    assert sort("time", "longest wait")[:100] == rising[::2]  # the unknown stay last
    assert texts(browser, "#time [aria-sort=ascending]") == ["longest wait"]
    assert texts(browser, "#rules tfoot th") == ["all 200 rows"]
    assert browser.get_log("browser") == []


def test_the_rows_by_sample_add_up_although_the_cheapest_share_one(browser, show):
    samples = [attempt(sample=f"S{n}", mem_mb=1000 + n) for n in range(1003)]
    show([*samples, replace(attempt(mem_mb=5000), job=Identity("index"))], "--by", "sample")
    assert texts(browser, "#values tbody tr:nth-child(-n+3) th") == [
        "(no sample)",
        "(4 others)",
        "S1002",
    ]
    jobs = "return [...document.querySelectorAll(arguments[0])].map(e => +e.dataset.value)"
    assert sum(browser.execute_script(jobs, "#values tbody td:nth-child(2)")) == 1004


def test_packs_bring_a_count_of_slurm_jobs_and_their_idle_time(browser, show, tmp_path):
    pack = PackRecord(RUN, "7", mem_mb=1000, cpus=1, held_s=7206, idle_s=6, ended=0)
    write_pack(runs.state_dir(tmp_path) / "history", RUN, pack)
    show([attempt(sample=name, slurm_id="7", packed=True) for name in "ab"])
    assert texts(browser, "#rules thead th")[1:3] == ["jobs", "SLURM jobs"]
    assert texts(browser, "#rules td")[:2] == ["2", "1"]
    assert "idle for 6 s, which adds 6 GB-s and 6 CPU-s" in texts(browser, "#idle")[0]


def test_the_timeline_has_the_colours_of_its_legend(browser, show):
    show(five_jobs())
    styles = "return [...document.querySelectorAll(arguments[0])].map(e => getComputedStyle(e)"
    legend = browser.execute_script(styles + ".backgroundColor)", "#timeline .swatch")
    fills = browser.execute_script(styles + ".fill)", "#timeline path")
    assert [fills.count(colour) for colour in legend] == [4, 1, 1]


@pytest.mark.slow
def test_twenty_thousand_jobs_make_a_small_page(browser, show):
    page = show(night_of(20_000))
    assert texts(browser, ".tile b")[0] == "20,000"
    assert sorted(texts(browser, "#input figcaption")) == sorted(RULES)
    assert page.stat().st_size < 600_000
    assert browser.execute_script("return document.querySelectorAll('*').length") < 6000


def test_markup_in_wildcards_and_evidence_stays_text(browser, show):
    odd = '</svg><b id="x">$\\a$ 样'
    kill = attempt(odd, odd + "\udcff", Cause.OOM, evidence=odd, curve=((0, 1),))
    show([kill], "--by", "sample")
    assert find(browser, "#x") == []
    assert texts(browser, "#todo h3") == [odd]
    assert texts(browser, "#values tbody th") == [odd + "\\udcff"]
    assert odd in texts(browser, "#setbacks td")
    assert odd + "\\udcff" in texts(browser, "#setbacks tbody th")[0]
    assert any('</svg><b id="x">$' in text for text in texts(browser, "#timeline text"))


def test_an_attempt_without_measurements_still_gets_a_page(browser, show):
    show([attempt(outcome=Cause.LOST, mem_mb=None, wall_s=None)])
    assert texts(browser, "#setbacks .cause") == ["lost"]
    assert find(browser, "svg") == []


def test_a_tools_own_error_is_not_drawn_as_a_kill(browser, show):
    kill, *others = five_jobs()
    show([replace(kill, by_tool=True), *others])
    assert texts(browser, "#setbacks .cause")[0] == "tool's own memory error"
    assert find(browser, "#kills, .cross") == []
    fills = "return [...document.querySelectorAll('path, use')].map(e => getComputedStyle(e).fill)"
    assert "rgb(213, 94, 0)" not in browser.execute_script(fills)


def test_one_job_gets_no_scatter_plot_and_tiny_inputs_get_plain_numbers(browser, show):
    tiny = [attempt("tiny", str(n), input_mb=n * 1e-5, peak_mb=90, threads=3) for n in (1, 2)]
    show([*five_jobs()[:2], *tiny])
    assert texts(browser, "#input figcaption") == ["tiny"]
    assert "input, bytes" in texts(browser, "#input text")
    assert not any(re.search(r"\de", label) for label in texts(browser, "text"))
    assert texts(browser, "#time tbody td:nth-child(2)") == ["-", "3"]


def test_a_narrow_window_does_not_scroll_sideways(browser, show):
    show([*five_jobs(), attempt("long" * 30, peak_mb=9)], "--by", "sample", width=500)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
