"""The reductions. Each is an identity, a lift, a combine and a finish, with the derivative of its result."""
