"""The wait for DataLoaders other than the training one."""

from types import SimpleNamespace

from slowbook_diagnose.profile.inside import loaders


def test_the_waits_of_known_loaders_still_add_up_once_no_more_are_followed(monkeypatch):
    monkeypatch.setattr(loaders, "describe", lambda loader, overrides: loader)
    recorder = SimpleNamespace(loader=None, events=SimpleNamespace(after_fetch=[]))
    watch = loaders.BatchWatch(recorder)
    (fetched,) = recorder.events.after_fetch
    others = [SimpleNamespace(num_workers=n) for n in range(loaders.MOST_LOADERS + 5)]
    for loader, waited in [*((loader, 1.0) for loader in others), (others[3], 9.0)]:
        fetched(SimpleNamespace(loader=loader, training=False, count=0, waited=waited), None)
    assert watch.held_out(None).loader is others[3]
