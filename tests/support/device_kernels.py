"""Switch to kernels that are as strict as a chip's, or to faulty ones, for one `with` block."""

from npu_sharding._stand_in.strict import strict_wrappers, wrapped_kernels

#: Runs each named op as `wrapper(reference, arguments by name)`.
replaced_kernels = wrapped_kernels


def chip_kernels(chip):
    return wrapped_kernels(strict_wrappers(chip))


def device_kernels(is_950=False):
    """A2's kernels. `is_950` takes unpermute's from Ascend 950, where they are stricter."""
    wrappers = strict_wrappers("A2")
    if is_950:
        for name, wrapper in strict_wrappers("950").items():
            if "unpermute" in name:
                wrappers[name] = wrapper
    return wrapped_kernels(wrappers)
