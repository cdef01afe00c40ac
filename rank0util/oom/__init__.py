"""Recognise out-of-memory errors in exceptions and logs."""

from rank0util.oom.advice import explain
from rank0util.oom.classify import OomMatch, classify_oom, group_members, is_oom
from rank0util.oom.logs import OomReport, oom_reports
from rank0util.oom.rule import OomRule
from rank0util.oom.rules import UNNAMED, register_oom_rule

__all__ = [
    "UNNAMED",
    "OomMatch",
    "OomReport",
    "OomRule",
    "classify_oom",
    "explain",
    "group_members",
    "is_oom",
    "oom_reports",
    "register_oom_rule",
]
