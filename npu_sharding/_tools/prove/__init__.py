"""`check` and `draft`: test sharding rules in one process, against the op on whole tensors.

`check` goes through these in order. `samples` calls it for each sample of a spec.

    check          the entry point, which fills a `Report` from `findings`
    sample_call    runs the call on whole tensors, for the expected results
    gradients      does the same for the gradients, and later differentiates through the shards
    reference      compares the kernel and its derivative with the op's formula
    all_rules      goes through the rules, alone and in pairs
    trials         tests one rule: on the sample, on `harsher_data`, and by the `structure` of the
                   formula, which `tracing` records and `propagation` follows
    variations     tests the rules on other calls, from `other_values` and `other_shapes`
    advice         looks for rules that the spec leaves out

`draft` goes through these, and tests each guess with `trials`.

    draft          the entry point, which prints a `Draft` with `literals`
    draft_cases    sorts the samples into cases, and keeps the rules that pass `all_rules`
    draft_splits   finds the dims that split, as a `draft_pattern`
    draft_sizes    generalizes that from the sample's shapes to others
    advice         finds the inputs that may stay `Partial`
    draft_when     finds the arguments that belong in `when=`

Below both, `simulate` runs a plan on all ranks, with `shards` for the local tensors and
`rank_threads` for the collectives. `compare` and `tolerance` decide whether a result is right.
"""
