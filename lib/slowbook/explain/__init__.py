"""From trials to results, caveats, findings and figures."""
