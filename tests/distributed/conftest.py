from npu_sharding.testing import make_mesh, mesh  # noqa: F401
