"""Each folder here is run in an environment of its own, by `make test-trainers`."""

import pytest


def _fail_a_skip(report):
    """The environment is made for these tests, so a skip could only hide a missing package."""
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped here: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip((yield))


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """The folder that the streams of support/pretraining.py read."""
    from support.pretraining import write_corpora

    return write_corpora(tmp_path_factory.mktemp("pretraining"))
