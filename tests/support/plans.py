"""Plans without a process group."""

from npu_sharding._tools.names import entries_named
from npu_sharding._tools.typed_call import parse_call


def entry_of(name):
    return min(entries_named(name), key=lambda entry: len(entry.spec.signature.name))


def call_of(name, words, mesh):
    entry = entry_of(name)
    arguments, places = parse_call(entry, words.split(), mesh)
    return entry.call(arguments, mesh, places)
