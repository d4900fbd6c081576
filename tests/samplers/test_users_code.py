"""Code from a script or a notebook finds in workers what it finds in the main process."""

import sys
import textwrap

import pytest

from tests.toys import ROOT, run, script

SOURCE = """
    import dataclasses, multiprocessing, threading
    import gymnasium, rlkit
    from tests.toys import Counter

    FACTOR = 1

    @dataclasses.dataclass
    class Answer:
        value: int

    def solve(number):
        return Answer(number * FACTOR)

    class Solver(Counter):
        def __init__(self, number=2, solver=solve):
            super().__init__(length=1)
            self.number, self.solver, self.pool = number, solver, multiprocessing.Pool(1)

        def step(self, action):
            answer = self.pool.apply(self.solver, (self.number,))
            assert isinstance(answer, Answer)
            return super().step(action)[0], answer.value, True, False, {}

        def close(self):
            self.pool.terminate()

    class Named(Solver):
        pass

    def policy(observation):
        return solve(0).value

    def make(env_id="Solver-v0"):
        return gymnasium.make(env_id, disable_env_checker=True)

    def rewards(sampler):
        return set(sampler.collect(rlkit.ActorCriticAgent(sampler.spec)).reward.ravel().tolist())

    gymnasium.register("Solver-v0", Solver, kwargs={"number": 1})

    if __name__ == "__main__":
        FACTOR = 10
        del gymnasium.registry["Solver-v0"]
        gymnasium.register("Solver-v0", Solver, kwargs={"number": 3})
        gymnasium.register("Named-v0", "__main__:Named")
        gymnasium.register("Unrelated-v0", Solver, kwargs={"number": threading.Lock()})
        with rlkit.CpuSampler(make, 1, 2, workers=1) as sampler:
            print(rewards(sampler))
            sampler.override_env_args({"env_id": "Named-v0"})
            print(rewards(sampler))
        options = {"preprocess": lambda env: env.close() or make(), "workers": 1}
        print(rlkit.evaluate(policy, Counter, 1, **options).returns)
        print(rlkit.evaluate(policy, lambda: Solver(4, solve), 1, workers=1).returns)
"""


@pytest.mark.skipif(
    sys.platform != "linux", reason="the env's own pool must fork, to see the guard's globals"
)
@pytest.mark.parametrize("is_script", [True, False], ids=["script", "no file, as in a notebook"])
def test_ids_pools_and_globals_from_under_the_main_guard(is_script, tmp_path):
    source = (
        f"import multiprocessing; multiprocessing.set_start_method('fork', True)\n{textwrap.dedent(SOURCE)}"
    )
    inline = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{source}"]
    result = run(script(tmp_path, source) if is_script else inline, tmp_path, timeout=200)
    assert (result.stdout.split(), result.stderr) == (["{30.0}", "{20.0}", "[30.0]", "[40.0]"], "")
