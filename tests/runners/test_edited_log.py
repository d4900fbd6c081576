import os
import resource
import shutil
import tracemalloc
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlkit import CsvLogger, Runner, UsageError
from rlkit.errors import RlkitWarning
from rlkit.runners.log_file import read_rows
from tests.toys import Counter, parts

LOG = Path("progress.csv")
WHOLE = "iteration,steps,loss\n1,512,0.5\n2,1024,\n3,1536,0.25\n"
NEW = "4,2048,0.125\n"
ONLY_NEW = "iteration,steps,loss\n" + NEW


def resume_and_log(steps=1536):
    log = CsvLogger(LOG)
    log.cut_after(steps)
    log.log({"iteration": 4, "steps": 2048, "loss": 0.125})


def copies():
    return [path.read_bytes() for path in Path().glob("progress_*.csv")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        WHOLE,
        "\ufeff" + WHOLE,
        WHOLE.replace("\n", "\r\n"),
        WHOLE.replace("\n", "\r"),
        WHOLE.replace("\n", "\n\n") + ",,\n",
        WHOLE.replace(",", ", "),
        WHOLE.replace("512", '"512"'),
        WHOLE.rstrip(),
    ],
)
def test_another_spelling_of_the_same_log_goes_on_in_rlkits(content):
    LOG.write_bytes(content.encode())
    resume_and_log()
    assert (LOG.read_bytes(), copies()) == ((WHOLE + NEW).encode(), [])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (WHOLE.replace(",", ";").replace(".", ",").encode(), ONLY_NEW),
        (WHOLE.replace(",", "\t").encode(), ONLY_NEW),
        (WHOLE.encode("utf-16"), ONLY_NEW),
        (WHOLE.upper().encode(), ONLY_NEW),
        (b"My run\n" + WHOLE.encode(), ONLY_NEW),
        (WHOLE.partition("\n")[2].encode(), ONLY_NEW),
        (b"iteration;steps;loss\n", ONLY_NEW),
        (WHOLE.replace("1024", '"1,024"').encode(), WHOLE.replace("2,1024,\n", "") + NEW),
        (WHOLE.replace("1024", "1,024").encode(), WHOLE.replace("2,1024,\n", "") + NEW),
        (WHOLE.replace("2,1024,", '"stray quote').encode(), WHOLE.replace("2,1024,\n", "") + NEW),
        (WHOLE.encode() + b"mean,n/a,1\n", WHOLE + NEW),
        (WHOLE.replace("\n", ",café\n").encode("cp1252"), WHOLE + NEW),
        (WHOLE.replace("\n", ",a note\n").encode(), WHOLE + NEW),
        (b"iteration,steps,loss\n3,1536,0.25\n1,512,0.5\n2,1024,\n", WHOLE + NEW),
    ],
)
@pytest.mark.parametrize("is_running", [False, True])
def test_an_edited_log_is_kept_and_its_sound_rows_go_on(content, expected, is_running):
    running = CsvLogger(LOG)
    running.log({"iteration": 1, "steps": 512, "loss": 0.5})
    LOG.write_bytes(content)
    with pytest.warns(RlkitWarning, match="file is kept as progress_edited_"):
        running.log({"iteration": 4, "steps": 2048, "loss": 0.125}) if is_running else resume_and_log()
    assert (LOG.read_text(), copies()) == (expected, [content])


def test_an_emptied_log_begins_again():
    LOG.touch()
    resume_and_log()
    assert (LOG.read_text(), copies()) == (ONLY_NEW, [])


def test_the_rows_that_resuming_drops_are_kept_beside_the_log():
    LOG.write_text(WHOLE + "4,2")
    resume_and_log(steps=512)
    assert LOG.read_text() == "iteration,steps,loss\n1,512,0.5\n" + NEW
    assert copies() == [b"iteration,steps,loss\n2,1024,\n3,1536,0.25\n4,2\n"]


def test_a_run_takes_an_edit_between_two_calls():
    runner, log = Runner(*parts(Counter), "run"), Path("run/progress.csv")
    runner.train(iterations=2)
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))
    runner.train(iterations=3)
    assert [row["steps"] for row in read_rows(log)] == [64, 128, 192]


@contextmanager
def locked(path):
    """Windows refuses a file that a spreadsheet has open. A folder in its place is refused anywhere."""
    path.rename("away")
    path.mkdir()
    yield
    path.rmdir()
    Path("away").rename(path)


@pytest.mark.parametrize("is_same_process", [True, False])
def test_rows_wait_while_the_log_is_locked(is_same_process):
    log = CsvLogger(LOG)
    log.log({"iteration": 1, "steps": 512, "loss": 0.5})
    with locked(LOG), pytest.warns(RlkitWarning, match="Cannot write the log") as said:
        log.log({"iteration": 2, "steps": 1024}), log.log({"iteration": 3, "steps": 1536, "loss": 0.25})
    log.log({"iteration": 4, "steps": 2048, "loss": 0.125}) if is_same_process else resume_and_log()
    assert (LOG.read_text(), os.listdir(), len(said)) == (WHOLE + NEW, [LOG.name], 1)


def test_a_row_that_only_half_fits_on_the_disk_is_written_later():
    log, limits = CsvLogger(LOG), resource.getrlimit(resource.RLIMIT_FSIZE)
    LOG.write_text(WHOLE.removesuffix("3,1536,0.25\n"))
    with pytest.warns(RlkitWarning, match="Cannot write the log"):  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (LOG.stat().st_size + 4, limits[1]))
        try:
            log.log({"iteration": 3, "steps": 1536, "loss": 0.25})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.log({"iteration": 4, "steps": 2048, "loss": 0.125})
    assert (LOG.read_text(), os.listdir()) == (WHOLE + NEW, [LOG.name])


def test_a_long_log_is_streamed():
    with LOG.open("w") as file:
        file.write("steps,a,b,c\n")
        file.writelines(f"{i}{',0.123456789012' * 3}\n" for i in range(20_000))  # 1 MB
    tracemalloc.start()
    try:
        log = CsvLogger(LOG)
        log.cut_after(9_999)
        log.log({"steps": 10_000, "new": 1})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400_000
    assert sum(1 for _ in read_rows(LOG)) == 10_001


def test_the_reader_names_a_line_that_it_cannot_read():
    LOG.write_text(WHOLE + "4,2")
    assert list(read_rows(LOG, ["loss"])) == [{"loss": 0.5}, {}, {"loss": 0.25}]
    with pytest.raises(UsageError, match="Did you mean 'loss'"):
        list(read_rows(LOG, ["los"]))
    LOG.write_text(WHOLE.replace("1024", '"1,024"'))
    with pytest.raises(UsageError, match=r"Line 3 of progress\.csv"):
        list(read_rows(LOG, ["steps"]))


@pytest.mark.parametrize("summary", [b"", b"[]", b"{}", b"\xff\xfe{"])
def test_a_damaged_summary(summary):
    Runner(*parts(Counter), "run").train(iterations=1)
    Path("run/summary.json").write_bytes(summary)
    shutil.copytree("run", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    with warnings.catch_warnings(action="ignore"):
        assert Runner(*parts(Counter), "run", resume=True).train(iterations=2)["steps"] == 128
    with pytest.raises(UsageError, match=r"checkpoints are gone.*delete its summary\.json"):
        Runner(*parts(Counter), "bare", resume=True)
