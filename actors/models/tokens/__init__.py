"""`TokenModel`: a chat model that samples from token ids to token ids."""
