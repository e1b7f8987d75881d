bitmill_test(engine USES engine ref cpu sim)
