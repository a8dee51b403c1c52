"""Compares versions of the user's job, and decides regression checks. See docs/compare.md."""

EXTENSIONS = {
    "names": {
        "Variants": "variants:Variants",
        "referee": "referee:referee",
        "gains": "gains:gains",
    },
    "commands": {"compare": "command"},
    "checks": {"compare": "variants:check_parameters"},
    "caveats": {"same code": "code:caveats"},
    "before_passing": {"scope": "scope:require_all_measured"},
    "findings": {"regression check": "scope:add_summary"},
}
