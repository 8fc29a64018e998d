"""`guiderail eval`, in the order of its steps.

`labels` reads what each row expects, with `shapes`, `columns` and `cells`. `runs` sends the rows under each version,
and `scoring` judges the replies. `findings` sums them up with `statistics`, `thresholds` and `cautions`.
`tables` and `page` show the result.
"""
