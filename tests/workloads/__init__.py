"""Problems and measures that the tests share with the benchmarks, which need neither pytest nor conftest.py."""
