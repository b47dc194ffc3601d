"""Real MPI jobs on this machine, which run the cases in ranks.py."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import support

import tagi_cy as tg

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
PATH = Path(tg.__file__).parents[1], Path(support.__file__).parent
# Open MPI needs leave to run in a container, and with more ranks than cores.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs MPI")
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_every_case_on_several_ranks(size, tmp_path):
    script = Path(__file__).with_name("ranks.py")
    command = [MPIEXEC, "-n", str(size), sys.executable, "-m", "mpi4py", script, tmp_path]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | OPEN_MPI | {"PYTHONPATH": os.pathsep.join(map(str, PATH))},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert f"{size} ranks passed" in result.stdout, result.stderr
