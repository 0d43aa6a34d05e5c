"""What the tests that look for spilled registers compile, and how they look."""

TARGETS = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a")
# These have the plans and the sources of sm_100a or sm_120a.
RELATED_TARGETS = ("sm_100f", "sm_103a", "sm_120f", "sm_121a")

# Full-size blocks, whose schedules are the ones that users get.
SIZES = {
    "gpt2": ("--batch", 8, "--seq", 1024),
    "llama-3.2-1b": ("--batch", 4, "--seq", 2048),
    "llama-3-8b": ("--batch", 2, "--seq", 4096),
    "qwen3-30b-a3b": ("--batch", 2, "--seq", 4096),
}


def assert_no_spills(report):
    commands = [command for command in report["commands"] if command["kind"] == "kernel"]
    assert commands
    assert all(command["registers"] > 0 for command in commands)
    spills = {
        f"{command['entry']}: {command['label']}": command["spill_bytes"]
        for command in report["commands"]
        if command.get("spill_bytes")
    }
    assert not spills
    # That is what ptxas does in place of spilling a tensor core's sums.
    assert not [remark for remark in report["remarks"] if "one at a time" in remark["message"]]
