"""Not built yet."""

select = NotImplemented
Selection = NotImplemented
