"""A pytest plugin. CI installs every tool and can download, so there a test may skip only for what it cannot change."""

import os
import re

import pytest
from program import SANITIZED

ALLOWED = ["NVIDIA GPU", "/shared/", "Linux", "file system", "processor", "sanitizer"]
if SANITIZED:
    ALLOWED.append("has no Python package")


def judge(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "cannot download" in reason or not re.search("|".join(ALLOWED), reason):
            report.outcome, report.longrepr = "failed", f"CI allows no such skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return judge((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return judge((yield))
