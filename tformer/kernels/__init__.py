"""Operations with a tuned implementation, each beside its plain twin."""
