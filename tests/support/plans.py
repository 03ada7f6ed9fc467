"""Calls for the planner, typed as on the command line. They need no process group."""

from npu_sharding._adapter.planner import global_call
from npu_sharding._tools.cli.parsing import parse_call
from npu_sharding._tools.names import entries_named


def entry_of(name):
    return min(entries_named(name), key=lambda entry: len(entry.spec.signature.name))


def call_of(name, words, mesh):
    entry = entry_of(name)
    arguments, places = parse_call(entry, words.split(), mesh)
    return global_call(entry, arguments, mesh, places)
