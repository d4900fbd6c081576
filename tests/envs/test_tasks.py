import gymnasium
import numpy as np
import pytest

from rlkit import UsageError, compare, evaluate
from rlkit_envs import SearchAndClearEnv, pixels
from rlkit_envs.search_and_clear import greedy
from rlkit_envs.steering import scripted_controller
from tests.toys import Remembers, first_batch


def test_recall_pays_memory_and_leaves_chance_without():
    assert evaluate(Remembers, "rlkit_envs:Recall-v0", 20).return_mean == 1
    forgetful = evaluate(lambda _, mask: mask.argmax(), "rlkit_envs:Recall-v0", 300)
    assert forgetful.return_mean == pytest.approx(1 / 3, abs=0.08)


def test_search_and_clear_charges_the_time_and_greedy_is_sensible():
    result = evaluate(greedy, SearchAndClearEnv, 10)
    assert result.metric("time") == [-total for total in result.returns]
    assert all(result.metric("success"))
    assert compare({"greedy": greedy, "random": "random"}, SearchAndClearEnv, 10)["differences"][0]["low"] > 0
    batch = first_batch("rlkit_envs:SearchAndClear-v0")
    assert (batch.duration == -batch.reward).all()


def test_a_controller_that_never_arrives_costs_time_and_does_no_work():
    env = SearchAndClearEnv(controller=lambda _: (0, 0))
    before, _ = env.reset(seed=0)
    after, reward, *_ = env.step(3)
    assert (reward, after["sites"].tolist()) == (-100, before["sites"].tolist())
    assert (
        max(
            evaluate(lambda seen: np.float32(scripted_controller(seen)), "rlkit_envs:Steering-v0", 20).lengths
        )
        < 30
    )


def test_not_drawing_skipped_frames_changes_nothing():
    fast, plain = (gymnasium.make("CarRacing-v3", max_episode_steps=17) for _ in range(2))
    fast, drawn = pixels.RepeatWithoutDrawing(fast, 5), []
    assert (fast.reset(seed=0)[0] == plain.reset(seed=0)[0]).all()
    draw_road = fast.unwrapped._render_road
    fast.unwrapped._render_road = lambda *args: (drawn.append(1), draw_road(*args))
    for frames in (5, 5, 5, 2):
        action = np.float32([0.1 * frames, 1, 0])
        observation, reward, _, truncated, _ = fast.step(action)
        steps = [plain.step(action) for _ in range(frames)]
        assert (observation == steps[-1][0]).all()
        assert (reward, truncated) == (sum(step[1] for step in steps), steps[-1][3])
    assert len(drawn) == 4


def test_cruise_control_reads_the_gauge_and_holds_the_speed():
    env = pixels.CruiseControl(pixels.RepeatWithoutDrawing(gymnasium.make("CarRacing-v3"), 4))
    env.reset(seed=0)
    for _ in range(22):
        env.step(np.float32([0, -1]))
        assert env.speed == pytest.approx(env.unwrapped.car.hull.linearVelocity.length, abs=6)
    assert env.speed == pytest.approx(35, abs=6)


def test_hard_steering_brakes_only_if_asked():
    pedals = []
    for brakes_in_turns in (False, True):
        spy = gymnasium.wrappers.TransformAction(
            gymnasium.make("CarRacing-v3"), lambda action: pedals.append(action[1:]) or action, None
        )
        env = pixels.CruiseControl(spy, brakes_in_turns)
        env.reset(seed=0)
        env.speed = 35.0
        env.step(np.float32([1, -1]))
    assert np.array(pedals) == pytest.approx(np.array([[0, 0], [0, 0.7]]))


def test_a_stalled_car_ends_its_episode_only_in_training():
    for training in (True, False):
        env = pixels.car_racing(gymnasium.make("CarRacing-v3", continuous=False), training)
        assert env.reset(seed=0)[0].shape == (3, 48, 48)
        assert any(env.step(0)[2] for _ in range(14)) == training


def test_leaving_the_centre_line_costs_in_training():
    costs = []
    for shift in (0, 0.5, 1):
        env = pixels.StayOnTheRoad(
            pixels.RepeatWithoutDrawing(gymnasium.make("CarRacing-v3", continuous=False), 1)
        )
        env.OFF_ROAD_COST = 0
        env.reset(seed=0)
        game = env.unwrapped
        _, angle, _, _ = game.track[0]
        for body in (game.car.hull, *game.car.wheels):
            body.position += shift * env.HALF_WIDTH * np.array([np.cos(angle), np.sin(angle)])
        before = game.prev_reward
        reward = env.step(0)[1]
        costs.append(game.reward - before - reward)
    assert costs == pytest.approx([0, 0.5, 2], abs=0.1)


def test_pongs_court_leaves_out_the_score():
    options = {"vectorized": True, "env_args": {"img_height": 210, "img_width": 160}}
    court = first_batch("ALE/Pong-v5", preprocess=pixels.pong_court, **options).observation
    whole = first_batch("ALE/Pong-v5", **options).observation
    assert (court == whole[..., 34:194, 16:144]).all()
    with pytest.raises(Exception, match="vectorized"):
        first_batch("CartPole-v1", preprocess=pixels.pong_court)


def test_preprocessing_is_told_whether_it_trains():
    def pay(env, training):
        return gymnasium.wrappers.TransformReward(env, lambda _: 2 + training)

    assert first_batch("CartPole-v1", preprocess=pay).reward.max() == 3
    result = evaluate("random", "CartPole-v1", 1, preprocess=pay)
    assert result.returns == [2 * result.lengths[0]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("atary", "Did you mean 'atari'"), ("atari", "one ALE game"), ("nowhere:f", "Cannot load the prepro")],
)
def test_preprocessing_that_does_not_fit_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        first_batch("CartPole-v1", preprocess=name)
