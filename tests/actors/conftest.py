import pytest


@pytest.fixture
def procs(shared_job):
    mesh = shared_job.state().a.spawn_procs({"gpus": 2})
    yield mesh
    mesh.stop().get()
