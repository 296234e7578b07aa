"""Not built yet."""

knot_loss = NotImplemented
