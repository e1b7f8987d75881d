bitmill_test(checker USES checker lang ptx)
