"""Other people's architectures, made tiny, with plain torch as the oracle."""
