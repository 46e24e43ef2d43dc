<?xml version="1.0" encoding="UTF-8"?>
<xml><records>
<record><rec-number>1</rec-number><ref-type name="Journal Article">17</ref-type>
<contributors><authors><author><style face="normal">Müller, A.</style></author><author>Okafor, N.</author></authors>
<secondary-authors><author>Editor, E.</author></secondary-authors></contributors>
<titles><title><style face="normal">Sleep, light and memory in </style><style face="italic">mice</style></title></titles>
<dates><year><style face="normal">2019</style></year></dates><electronic-resource-num>10.1000/a1</electronic-resource-num>
<urls><pdf-urls><url>internal-pdf://pdf/a1.pdf</url></pdf-urls></urls></record>
<record><contributors><authors><author>Ito, K.</author></authors></contributors>
<titles><title>Café noise and recall</title></titles><abstract>Cups &amp; spoons.</abstract>
<dates><pub-dates><date>May 2021</date></pub-dates></dates></record>
</records></xml>
