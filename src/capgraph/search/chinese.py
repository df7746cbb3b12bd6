"""A glossary of everyday software Chinese, so that a query in one language finds a tool described in the other."""

import re
from functools import cache

_GLOSSARY = """
create 创建 新建 建立 创立 創建; add 添加 新增 增加 加入 加上; generate 生成 产生 制作; insert 插入; append 追加
delete 删除 删掉 删 刪除; remove 移除 去掉 去除; clear 清除 清空 清理; update 更新; edit 编辑 編輯; modify 修改 更改 改
replace 替换; set 设置 设定 設定; get 获取 取得 获得 得到 獲取; read 读取 阅读 读 讀取; view 查看 看看; show 显示 展示
list 列出 列表 列举 清单; search 搜索 搜寻 检索 搜 搜尋; find 查找 寻找 找; query 查询 查 查詢; filter 筛选 过滤
run 运行; execute 执行 執行; call 调用; start 启动 开始 开启; stop 停止 终止; cancel 取消; restart 重启; pause 暂停
open 打开; close 关闭; send 发送 发 傳送; receive 接收; publish 发布 发表; reply 回复; forward 转发; share 分享 共享
write 写入 写 编写 撰写; save 保存 儲存; storage 存储; copy 复制 拷贝; paste 粘贴; move 移动; rename 重命名 改名
upload 上传 上傳; download 下载 下載; import 导入; export 导出; sync 同步; backup 备份; restore 恢复 还原; undo 撤销
merge 合并; split 拆分 分割; convert 转换 转成 转为 转化; compress 压缩; unzip 解压; encrypt 加密; decrypt 解密
encode 编码; decode 解码; parse 解析; extract 提取 抽取; scrape 抓取; crawl 爬取 爬虫; recognize 识别; detect 检测
check 检查; validate 验证 校验; test 测试; debug 调试; fix 修复; analyze 分析; compare 比较 对比; statistics 统计
calculate 计算; summary 总结 摘要 概括 汇总; translate 翻译 翻譯; sort 排序; monitor 监控 监测; track 跟踪 追踪
install 安装; uninstall 卸载; deploy 部署; build 构建; compile 编译; upgrade 升级; rollback 回滚; scale 扩容 缩放
login 登录; logout 登出; register 注册; subscribe 订阅; follow 关注; invite 邀请; assign 分配 指派; approve 批准 审批
click 点击 单击; input 输入; output 输出; fill 填写 填充; select 选择 选中; scroll 滚动; drag 拖动 拖拽; hover 悬停
navigate 导航 跳转; visit 访问; browse 浏览; refresh 刷新; wait 等待; switch 切换; connect 连接; scan 扫描; print 打印
play 播放; record 记录 录制; draw 绘制 画 绘图; render 渲染; preview 预览; crop 裁剪; rotate 旋转; resize 调整大小
recommend 推荐; predict 预测; plan 计划 规划; manage 管理; optimize 优化; enable 启用; disable 禁用; reset 重置
buy 购买 买; sell 出售 卖; book 预订 预约 预定; pay 支付 付款; refund 退款; transfer 转账; trade transaction 交易
file 文件 档案 檔案; folder 文件夹 資料夾; directory 目录; path 路径; document 文档 文檔; content 内容; text 文本 文字
title 标题; paragraph 段落; table 表格 表; spreadsheet 电子表格; worksheet 工作表; workbook 工作簿; cell 单元格
column 列名; field 字段; formula 公式; slide 幻灯片; presentation 演示文稿; template 模板; format 格式; font 字体
style 样式; color 颜色; layout 布局; theme 主题; icon 图标; component 组件; design 设计; layer 图层; model 模型
image 图片 图像 圖片; photo 照片; screenshot 截图 截屏 截圖; screen 屏幕; video 视频 影片; audio 音频; sound 声音
speech voice 语音; music 音乐; song 歌曲; playlist 歌单 播放列表; subtitle 字幕; transcribe 转录; movie 电影
chart 图表; bar chart 柱状图 条形图; line chart 折线图; pie chart 饼图; scatter chart 散点图; flowchart 流程图
mind map 思维导图; word cloud 词云; visualize 可视化; dashboard 仪表盘 仪表板; report 报告 报表; qr code 二维码
code 代码 源码 程式碼; script 脚本; function 函数; variable 变量; program 程序; repository 仓库 代码库; branch 分支
commit submit 提交; push 推送; pull 拉取; clone 克隆; pull request 拉取请求 合并请求; issue 问题 议题; ticket 工单
version 版本; diff 差异; review 审查 评审 审核; dependency 依赖; package 软件包; plugin 插件; api 接口; request 请求
response 响应; error 错误 报错; exception 异常; bug 缺陷; log 日志; history 历史; metric 指标; alert 告警 警报 预警
performance 性能; status 状态; config 配置; parameter 参数; environment 环境; command 命令 指令; terminal 终端 命令行
process 进程; system 系统; server 服务器 伺服器; service 服务; container 容器; container image 镜像; cluster 集群
node 节点; namespace 命名空间; instance 实例; virtual machine 虚拟机; cloud 云; bucket 存储桶; resource 资源
pipeline 流水线; workflow 工作流; automation 自动化; network 网络; domain 域名; port 端口; certificate 证书
memory 内存 记忆; disk 磁盘; cache 缓存; queue 队列; device 设备; phone 手机 电话; computer 电脑; app 应用
database 数据库 資料庫; data 数据 資料; dataset 数据集; index 索引; collection 集合; vector 向量; schema 表结构
key 键 密钥; password 密码; token 令牌 代币; permission 权限; role 角色; security 安全; vulnerability 漏洞
web page 网页 網頁; page 页面; website 网站; url 网址; link 链接; browser 浏览器; tab 标签页; button 按钮; form 表单
element 元素; window 窗口; clipboard 剪贴板; keyboard 键盘; mouse 鼠标; web 互联网 网上 联网; keyword 关键词 关键字
email 邮件 邮箱 电子邮件 郵件; inbox 收件箱; attachment 附件; draft 草稿; message 消息 訊息; sms 短信; chat 聊天
conversation 对话; session 会话; channel 频道; group 群组 群聊 分组; notification 通知; reminder 提醒; comment 评论
post 帖子; tweet 推文; article 文章; blog 博客; note 笔记 便签 备忘录; bookmark 书签 收藏; tag label 标签
user 用户; account 账户 账号; member 成员; team 团队; organization 组织; contact 联系人 通讯录; customer 客户
employee 员工; company 公司 企业; project 项目; task 任务; todo 待办; board 看板; card 卡片; workspace 工作区
calendar 日历; schedule event 日程; event 事件 活动; meeting 会议; time 时间 几点 時間; date 日期; timezone 时区
timer 定时 计时; today 今天 今日; tomorrow 明天; yesterday 昨天; week 本周 下周 星期; holiday 节假日; lunar 农历
current 当前 现在 目前; latest 最新; recent 最近; realtime 实时; daily 每日 每天; all 所有 全部; batch 批量; random 随机
detail 详情 详细; information 信息; name 名称 名字; type 类型; category 分类 类别; count 数量; size 大小; result 结果
weather 天气 天氣; forecast 预报; temperature 温度 气温; rain 下雨 降雨; air quality 空气质量; earthquake 地震
map 地图; location 位置 地点 定位; address 地址; coordinates 坐标 经纬度; route 路线; directions 怎么走; distance 距离
nearby 附近 周边; city 城市; country 国家; driving 驾车 开车; walking 步行; cycling 骑行; transit 公交 地铁
traffic 交通 路况 流量; train 火车 高铁 列车; station 车站; ticket 车票 门票 票; flight 航班 机票; hotel 酒店
travel 旅行 旅游; attraction 景点; restaurant 餐厅 饭店; recipe 菜谱 食谱; food 美食 食物; dish 菜品; eat 吃
ingredient 食材; nutrition 营养; health 健康; medical 医疗 医学; drug 药物 药品; exercise 运动 健身; sport 体育
stock 股票; stock price 股价; market quote 行情; market 市场; fund 基金; bond 债券; futures 期货; price 价格
finance 金融 财经 财务; financial statement 财报; exchange rate 汇率; currency 货币; cryptocurrency 加密货币
bitcoin 比特币; ethereum 以太坊; blockchain 区块链; wallet 钱包; balance 余额; contract 合约 合同; invest 投资
bank 银行; invoice 发票; bill 账单; order 订单; product 商品 产品; inventory 库存; shopping 购物; cost 费用 成本
discount 优惠 折扣; delivery 快递 物流; sales 销售; advertising 广告; tax 税; job 职位 招聘; resume 简历; house 房产
news 新闻 资讯 快讯 新聞; trending 热搜 热榜 热门 热点; trend 趋势; ranking 排行 排名 榜单; topic 话题
paper 论文; literature 文献; academic 学术; research 研究; author 作者; citation 引用; patent 专利; law 法律
knowledge 知识; knowledge graph 知识图谱; entity 实体; relation 关系; encyclopedia 百科; dictionary 词典; word 单词
book 图书 书籍; course 课程; game 游戏; technology 科技 技术; entertainment 娱乐; art 艺术; museum 博物馆; math 数学
language 语言; chinese 中文; english 英文 英语; ai 人工智能; prompt 提示词; agent 智能体; reasoning 推理; think 思考
google 谷歌; baidu 百度; bing 必应; wikipedia 维基百科; wechat 微信; weibo 微博; zhihu 知乎; douyin 抖音; douban 豆瓣
bilibili 哔哩哔哩; xiaohongshu 小红书; taobao 淘宝; alipay 支付宝; amap 高德; feishu lark 飞书; dingtalk 钉钉
twitter 推特; youtube 油管; apple 苹果; microsoft 微软; amazon 亚马逊; android 安卓; aliyun 阿里云; tencent 腾讯
"""
"""Entries end at a semicolon or with the line: the English, then the Chinese words that mean it."""


@cache
def _meanings() -> dict[str, str]:
    meanings = {}
    for entry in re.split("[;\n]", _GLOSSARY):
        english = " ".join(word for word in entry.split() if word.isascii())
        meanings.update({word: english for word in entry.split() if not word.isascii()})
    return meanings


def gloss(text: str) -> list[str]:
    """The English for each known word of unspaced text, taking the longest word at each place."""
    meanings = _meanings()
    english, start = [], 0
    while start < len(text):
        for end in range(start + 4, start, -1):
            if meaning := meanings.get(text[start:end]):
                english.append(meaning)
                break
        start = end
    return english


def in_english(text: str) -> str:
    """The text with its Chinese glossed word by word, for an embedding model that cannot read it."""
    return re.sub("[\u3400-\u9fff]+", lambda run: f" {' '.join(gloss(run[0]))} ", text)
