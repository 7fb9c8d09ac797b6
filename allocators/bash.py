"""Bash that the allocators' job scripts share."""


def holding(script: str) -> str:
    """Bash that puts `script`, unchanged, into $host_script."""
    end = "END_OF_HOST_SCRIPT"
    while end in script:
        end += "_"
    return f"IFS= read -r -d '' host_script <<'{end}'\n{script}\n{end}\n"
