"""From a result to what people read: figures, tables, the executed notebook and its folder."""
