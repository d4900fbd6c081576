import math

from rlkit.runners.service_logger import Point, thinned


def test_each_column_is_thinned_separately_and_keeps_its_last_value():
    points = [Point(i, 0.0, {"loss": i, "eval": 7.9 if i == 2 else math.nan}) for i in range(1, 8)]
    assert [(point.steps, point.values) for point in thinned(points, 3)] == [
        (1, {"loss": 1}),
        (2, {"eval": 7.9}),
        (4, {"loss": 4}),
        (7, {"loss": 7}),
    ]
    assert len(thinned(points, math.inf)) == 7
