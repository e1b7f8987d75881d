bitmill_test(media USES media)
