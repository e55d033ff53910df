"""`pip install git+URL` as a user runs it, with CUDA if there is nvcc. See `make test-install`."""

import shutil

from installing import BUILD_S, Environment, git_url


def test_pip_installs_from_a_git_url(cluster, tmp_path):
    user = Environment(cluster, tmp_path / "environment")
    user.pip("install", git_url(tmp_path / "source")).output(BUILD_S)
    plugins = {path.name for path in user.packages.glob("thinwire/lib/*cuda.so")}
    expected = {"libthinwire_cuda.so", "libthinwire-worker-cuda.so"}
    assert plugins == (expected if shutil.which("nvcc") else set())
    user.check()
