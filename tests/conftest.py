import functools
import os
import threading
import uuid
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import hypothesis
import pytest
from s3fs import S3FileSystem

from rljob_trainer.storage.bucket import _outage_of
from tests.helpers import BucketFolder, Runner
from tools import tiny
from tools.faulty_proxy import FaultyProxy
from tools.minio import minio
from tools.programs import ROOT, TOOLS, extend_path

collect_ignore = ["node"]  # These tests run only under `make test-node`, which names their folder.
extend_path()
# No S3 client of a test may look for real credentials, or reach anything but loopback.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up-key")
# Without bytecode, every process that a test starts would spend ten seconds compiling torch's sources.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tiny models gain nothing from threads, and several processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/site"), os.environ.get("PYTHONPATH")]))
# With this setting, vLLM's worker runs without a process of its own, as it does on one GPU. That saves a third of
# vLLM's start-up time.
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
# Without shared caches, each pod would fill its own, which takes vLLM and torch.compile half a minute.
os.environ.setdefault("VLLM_CACHE_ROOT", str(TOOLS / "cache" / "vllm"))
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(TOOLS / "cache" / "inductor"))
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks tests as slow or unit, and splits them between the two processes of `make test`.

    One process runs the tests of the cluster and of vLLM. Every other file, and each test on the null GPU, goes to
    whichever process is free.
    """
    for item in items:
        if item.get_closest_marker("null_gpu"):
            item.add_marker(pytest.mark.slow)
            continue
        clustered = "cluster" in item.fixturenames
        serves = clustered or item.path.name in ("test_vllm.py", "test_tutorial.py")
        item.add_marker(pytest.mark.xdist_group("servers" if serves else item.path.stem))
        if clustered or item.get_closest_marker("long"):
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("slow") and not {"runner", "graphs"} & set(item.fixturenames):
            item.add_marker(pytest.mark.unit)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < item.get_closest_marker("gpu").kwargs.get("count", 1):
            pytest.skip("needs more GPUs than are here")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(lambda shape: tiny.make_model(tmp_path_factory.mktemp(shape), shape))


@pytest.fixture(scope="session")
def vision_model_of(tmp_path_factory):
    from tests.trainer import vision

    return functools.cache(lambda family: vision.make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("llama")


@pytest.fixture
def runner(tmp_path, capfd):
    return Runner(tmp_path, capfd)


@pytest.fixture
def web_folder(tmp_path):
    """Yields a folder, and the address at which a web server on loopback serves that folder."""
    folder = tmp_path / "web"
    folder.mkdir()

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def new_s3_clients():
    """Drops the S3 clients that fsspec has cached, since each keeps the endpoint of the test that made it."""
    S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Yields a client of a real S3 server on loopback with one bucket, and the variables that reach the server."""
    with minio(tmp_path_factory.mktemp("minio"), "bucket") as started:
        yield started


@pytest.fixture
def bucket(s3, monkeypatch):
    """Yields a new folder in MinIO, which this process and its children reach only through a FaultyProxy."""
    client, variables = s3
    with closing(FaultyProxy(variables["AWS_ENDPOINT_URL"])) as proxy:
        variables = variables | {"AWS_ENDPOINT_URL": proxy.url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        _outage_of.cache_clear()
        yield BucketFolder(f"s3://bucket/{uuid.uuid4().hex[:8]}", client, proxy, variables)
