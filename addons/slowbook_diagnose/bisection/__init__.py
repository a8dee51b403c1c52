"""Find the first slow release of torch, or commit. docs/bisect.md describes it."""

EXTENSIONS = {
    "names": {"Bisection": "stages:Bisection"},
    "commands": {"bisect": "command"},
    "rules": {"revision": "parameters:revision"},
    "checks": {"bisect": "parameters:check"},
}
