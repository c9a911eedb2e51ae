"""Tensors only: decoding, the cache, teacher-forced passes and the signals."""
