"""The spec notation, from its text to the sharding rules of one call. No torch.distributed here.

1. `parser` turns a pattern's text into a `Pattern` (`pattern`).
2. `checked` checks a `Form` (`form`) against the op's `Signature` (`signature`).
3. `spec` and `cases` pick the form that covers a call.
4. `binding` gives each named dim its size in that call.
5. `rules` lists the placements that the call's tensors may have on one mesh dim.

`backward` derives a backward op's spec from its forward's, and `outputs` a fake kernel.
"""
