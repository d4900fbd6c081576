import io
import math

import pytest
from rich.console import Console

from rlkit import ProgressBar


@pytest.mark.parametrize("on_terminal", [False, True])
def test_the_latest_evaluation_stays_on_show(on_terminal):
    screen = io.StringIO()
    console = Console(
        file=screen, force_terminal=on_terminal, force_interactive=on_terminal, width=80, _environ={}
    )
    evaluations = [{}, *({"eval_return_mean": mean} for mean in (1.0, 7.9, math.nan)), {}]
    with ProgressBar(70_000, console) as bar:
        for i, evaluation in enumerate(evaluations, 1):
            bar.log({"steps": 1000 * i, "steps_per_second": 1000.0, "return_mean": 7.5} | evaluation)
    assert "1,000 steps | return 7.50 | 1,000 steps/s" in screen.getvalue()
    assert "5,000 steps | return 7.50 | eval 7.90 | 1,000 steps/s | 0:01:05 left" in screen.getvalue()
