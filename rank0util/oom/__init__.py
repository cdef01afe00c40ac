"""Recognise out-of-memory errors in exceptions and logs."""

from rank0util.oom.classify import OomMatch, classify_oom, group_members, is_oom
from rank0util.oom.logs import RETRYING
from rank0util.oom.rule import OomRule
from rank0util.oom.rules import register_oom_rule

__all__ = ["RETRYING", "OomMatch", "OomRule", "classify_oom", "group_members", "is_oom", "register_oom_rule"]
