import subprocess
import sys

CALLER = """
from guiderail_shared.jit import kernel
from sums.constants import STEP

@kernel()
def following(number):
    return number + STEP
"""
PROGRAM = "from sums.caller import following; print(following(1), sum(following.stats.cache_hits.values()))"


def test_a_cached_kernel_is_compiled_again_when_a_module_that_it_imports_has_changed(tmp_path):
    (tmp_path / "sums").mkdir()
    (tmp_path / "sums/caller.py").write_text(CALLER)

    def run(step):
        (tmp_path / "sums/constants.py").write_text(f"STEP = {step}")
        return subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True).split()

    assert [run(step) for step in (1, 1, 20)] == [["2", "0"], ["2", "1"], ["21", "0"]]
