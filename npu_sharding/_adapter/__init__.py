"""Registration with DTensor, and running a plan. Only this package uses torch's private names."""
