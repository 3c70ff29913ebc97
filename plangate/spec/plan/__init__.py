"""The workflow plan format: `load_plan` checks a folder, and turns every spelling into one set of models."""

from plangate.spec.plan.load import load_plan
from plangate.spec.plan.models import (
    END,
    ROOT_FOLDERS,
    STORES,
    Access,
    Call,
    Check,
    Choice,
    Config,
    Conversation,
    DbRule,
    FileRule,
    Foreach,
    Gate,
    HumanInput,
    Item,
    Message,
    Plan,
    Route,
    Routing,
    Schema,
    Script,
    Scripted,
    Step,
    Store,
    store_of,
)
from plangate.spec.plan.problems import PlanError, Problem
from plangate.spec.plan.text import fill

__all__ = [
    "END", "ROOT_FOLDERS", "STORES", "Access", "Call", "Check", "Choice", "Config", "Conversation", "DbRule",
    "FileRule", "Foreach", "Gate", "HumanInput", "Item", "Message", "Plan", "PlanError", "Problem", "Route", "Routing",
    "Schema", "Script", "Scripted", "Step", "Store", "fill", "load_plan", "store_of",
]  # fmt: skip
