"""The checks of `rljob selftest`, on random models and made-up rollouts, so that nothing is downloaded."""
