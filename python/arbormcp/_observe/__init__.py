"""Shows what happened: the audit log, metrics, spans, the wire's trace, readiness."""
