"""For tests that break the engine on purpose, to show that a check can fail."""


def rewritten(function, old, new):
    """SQL that changes a piece of one of the engine's functions, and fails if that piece is gone."""
    return f"""DO $do$ DECLARE source text := pg_get_functiondef('postbus.{function}'::regproc); BEGIN
        ASSERT strpos(source, $old${old}$old$) > 0, 'postbus.{function} has changed';
        EXECUTE replace(source, $old${old}$old$, $new${new}$new$);
    END $do$;"""
