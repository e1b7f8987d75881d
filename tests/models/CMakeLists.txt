bitmill_test(models USES engine ref)
